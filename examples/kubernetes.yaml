# Nodes behind a headless Service, and the demo as their trainer. Build the Dockerfile twice, push
# the images to where the cluster can pull them, and put their names below:
#
#     docker build --tag lossfleet:cpu .
#     docker build --tag lossfleet:gpu --build-arg TORCH_INDEX=https://pypi.org/simple .
#     lossfleet keygen cluster.key
#     kubectl create secret generic lossfleet-key --from-file=key=cluster.key
#     kubectl apply --filename examples/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: lossfleet-nodes
spec:
  # Its name then has a record for each ready node, and the trainer connects to them all.
  clusterIP: None
  selector:
    app: lossfleet-node
  ports:
    - name: lossfleet
      port: 7450
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lossfleet-nodes
spec:
  replicas: 3
  selector:
    matchLabels:
      app: lossfleet-node
  template:
    metadata:
      labels:
        app: lossfleet-node
    spec:
      # Time to drain. Keep it above twice your longest sample.
      terminationGracePeriodSeconds: 120
      # The pod's first process then reaps what samples leave behind.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
      initContainers:
        # A Secret's files belong to root, and the key should be readable by its user alone.
        - name: key
          image: lossfleet:cpu
          command: [install, -m, "600", /run/lossfleet/secret/key, /run/lossfleet/private/key]
          volumeMounts:
            - {name: secret, mountPath: /run/lossfleet/secret}
            - {name: private, mountPath: /run/lossfleet/private}
      containers:
        - name: node
          image: lossfleet:cpu
          command: [lossfleet, serve, --listen, "0.0.0.0:7450"]
          env:
            - {name: LOSSFLEET_KEY_FILE, value: /run/lossfleet/private/key}
          ports:
            - {name: lossfleet, containerPort: 7450}
          volumeMounts:
            - {name: private, mountPath: /run/lossfleet/private, readOnly: true}
          resources:
            # A node starts one worker for each core of its limit.
            limits: {cpu: "8", memory: 8Gi}
          startupProbe:
            exec:
              command: [lossfleet, status, "127.0.0.1:7450"]
            periodSeconds: 5
            timeoutSeconds: 15
            failureThreshold: 36
          readinessProbe:
            exec:
              command: [lossfleet, status, "127.0.0.1:7450"]
            periodSeconds: 30
            timeoutSeconds: 15
          livenessProbe:
            exec:
              command: [lossfleet, status, "127.0.0.1:7450"]
            periodSeconds: 60
            timeoutSeconds: 15
      volumes:
        - {name: secret, secret: {secretName: lossfleet-key}}
        - {name: private, emptyDir: {medium: Memory}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: lossfleet-trainer
spec:
  template:
    spec:
      # It gives up after 30 seconds without a node, so it may need another start.
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
      initContainers:
        - name: key
          image: lossfleet:gpu
          command: [install, -m, "600", /run/lossfleet/secret/key, /run/lossfleet/private/key]
          volumeMounts:
            - {name: secret, mountPath: /run/lossfleet/secret}
            - {name: private, mountPath: /run/lossfleet/private}
      containers:
        - name: trainer
          image: lossfleet:gpu
          command: [python, /opt/lossfleet/examples/forecast.py, --device, cuda]
          env:
            - {name: LOSSFLEET_KEY_FILE, value: /run/lossfleet/private/key}
            - {name: LOSSFLEET_ADDRESS, value: "lossfleet-nodes:7450"}
          volumeMounts:
            - {name: private, mountPath: /run/lossfleet/private, readOnly: true}
          resources:
            limits: {nvidia.com/gpu: 1}
      volumes:
        - {name: secret, secret: {secretName: lossfleet-key}}
        - {name: private, emptyDir: {medium: Memory}}
